"""Render results as tables, figures, HTML pages and videos. Renderers are functions of the result records."""
