"""Maps boxes, masks and keypoints onto the stored image, and turns them into record features."""
