"""Images and labels on the host.

`load.load_data` opens a name or path as a source (see `sources.Source`). `reader.Reader` selects
images of a source and preprocesses them for one model. Most other modules read one file format.
"""
