"""Works out where the images of an input are, and what its folders, files and columns mean."""
