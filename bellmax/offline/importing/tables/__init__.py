"""Tables of logs, as people save them, read into episodes."""
