"""Static SVG pictures, each with a text form. Pure: reports in, displays out."""
