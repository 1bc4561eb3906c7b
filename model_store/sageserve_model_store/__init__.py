"""What a model is: layer maths, file format, versions and imports."""
