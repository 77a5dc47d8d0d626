"""Draws a data set from its shards as one HTML page, in which every part has a size limit."""
