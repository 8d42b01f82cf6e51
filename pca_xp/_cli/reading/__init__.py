"""From a file and the command's options to a `Table`."""
