"""The report of `localneuron check`: from journals to findings, and from those to text and a page."""
