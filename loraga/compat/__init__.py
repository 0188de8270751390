"""Every difference between versions of the libraries, and every name that they do not publish."""
