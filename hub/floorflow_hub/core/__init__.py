"""Settings, geometry and the input data types that every layer uses."""
