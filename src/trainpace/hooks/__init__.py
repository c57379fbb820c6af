"""What runs inside a training job: it finds the end of each step, and tells trainpace.

`sitecustomize` loads this package by its path, under another name, when the job imports a
framework. So it uses only the standard library and relative imports, and works on Python 3.8.
Each framework's file has a function for each module that it patches, listed in `sitecustomize`.
"""
