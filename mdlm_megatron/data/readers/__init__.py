"""One reader for each format. Each yields (place, record), with a `BadRecord` where a record is spoiled."""
