"""The three model APIs, as codecs with no I/O. `contract` says what each provides."""
