"""Many runs from one file: reading it, and getting them trained here or on a cluster."""
