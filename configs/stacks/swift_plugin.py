"""ms-swift's `external_plugins` takes a file. Importing the module registers the callback."""

import loraga.integrations.swift  # noqa: F401
