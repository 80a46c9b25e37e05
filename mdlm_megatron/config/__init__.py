"""The typed configuration: its schema, its files, and the checks that span sections."""
