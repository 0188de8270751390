"""How well each init trains: `study` says what to run, `training` runs it, `records` keeps the results."""
