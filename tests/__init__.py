"""The tests mirror the package. Modules without the test_ prefix are what they share."""
