"""The webdev grader: Chromium renders the agent's `dist/`, and a vision judge scores the screenshot."""
