"""The standard keys of a record. Other people's readers depend on every string here.

`output_layouts` says how the other layouts store them.
"""

ENCODED = "image/encoded"
FORMAT = "image/format"
HEIGHT = "image/height"
WIDTH = "image/width"
SOURCE_HEIGHT = "image/source/height"
SOURCE_WIDTH = "image/source/width"
SOURCE_SCALE = "image/source/scale"
SOURCE_OFFSET = "image/source/offset"
FILENAME = "image/filename"
SOURCE_ID = "image/source_id"
SHA256 = "image/key/sha256"
LABEL = "image/class/label"
LABEL_TEXT = "image/class/text"
CAPTION = "image/caption"

BOX_XMIN = "image/object/bbox/xmin"
BOX_YMIN = "image/object/bbox/ymin"
BOX_XMAX = "image/object/bbox/xmax"
BOX_YMAX = "image/object/bbox/ymax"
BOX_CORNERS = BOX_XMIN, BOX_YMIN, BOX_XMAX, BOX_YMAX
OBJECT_LABEL = "image/object/class/label"
OBJECT_TEXT = "image/object/class/text"
OBJECT_AREA = "image/object/area"
OBJECT_IS_CROWD = "image/object/is_crowd"
OBJECT_DIFFICULT = "image/object/difficult"
OBJECT_MASK = "image/object/mask"
KEYPOINT_X = "image/object/keypoint/x"
KEYPOINT_Y = "image/object/keypoint/y"
KEYPOINT_VISIBILITY = "image/object/keypoint/visibility"
KEYPOINTS = KEYPOINT_X, KEYPOINT_Y, KEYPOINT_VISIBILITY
CLASS_MASK = "image/segmentation/class/encoded"
# The key of a user's column is this prefix followed by the column's name.
COLUMN_PREFIX = "image/column/"

# A feature set stores a backbone's output under this key, in place of the image.
FEATURES = "image/features"
