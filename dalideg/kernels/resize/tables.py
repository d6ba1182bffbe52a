"""The layout of resize requests, descriptors and weight tables."""

# Pillow's filters antialias when downscaling, and torch's do not.
NEAREST, BILINEAR, BICUBIC, BOX, AREA, TORCH_BILINEAR, TORCH_BICUBIC = range(7)
INTERPOLATIONS = {"bilinear": BILINEAR, "bicubic": BICUBIC}  # each code equals the filter's support in pixels

# Columns of a request, which is float64: a (vertical, horizontal) pair of each, and then the interpolation.
START, STOP, INPUT_SIZE, OUTPUT_SIZE, CROP_OFFSET, INTERPOLATION = range(0, 12, 2)
REQUEST_COLUMNS = INTERPOLATION + 1

# Columns of an image's descriptor, which is int64. The last three are (vertical, horizontal) pairs.
SOURCE, SOURCE_WIDTH, TARGET, OWNS_TABLES = range(4)  # an image may share the tables of the previous one
OUT_SIDE, TABLE, STRIDE = range(4, 10, 2)
DESCRIPTOR_COLUMNS = STRIDE + 2

# Columns of a weight table, which is int32 and has one row per output index.
FIRST, TAPS, WEIGHTS = range(3)
