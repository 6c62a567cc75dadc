"""Published schemes, one a file. Each is a pattern for a scheme of your own."""
