"""The ways to reduce the messages of a route into its receivers."""
