"""Column indices of the int32 row that describes a sample to a stage, and border modes."""

HEIGHT, WIDTH = 0, 1  # size of the iteration grid, in pixels or channel values
SOURCE_HEIGHT, SOURCE_WIDTH = 2, 3
OUT, SOURCE, OTHER = 4, 5, 6  # offset of the sample in each buffer
KEY_LOW, KEY_HIGH = 7, 8
PARAMETERS = 9  # the values of the stage's named parameters, in the order of its signature
COLUMNS = 16

# Border modes: aaa|abc, cb|abc, ba|abc and 000|abc
REPEAT, MIRROR, REFLECT, ZERO = range(4)
