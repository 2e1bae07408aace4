"""What every other package stands on: errors, threats, registries, files and processes."""
