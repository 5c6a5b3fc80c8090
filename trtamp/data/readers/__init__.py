"""One reader for each kind of data that users have."""
