"""What a compile says about its result: the manifest, the summary and the report."""
