project = "crispseg"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = "crispseg"
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
