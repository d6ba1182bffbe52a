"""Buffer sizes and prefetch depths of the data pipeline, in pipeline order. None of them changes a result."""

# Fetch from object storage
CONCURRENT_REMOTE_TASKS = {"file": 8, "request": 64, "part": 16}  # threads for each kind of task
REMOTE_PART_BYTES = 1 << 23  # of one request
REMOTE_PREFETCH_BYTES = 1 << 28  # of samples that are read ahead because the disk cache is full
DISK_CACHE_FRACTION = 0.5  # of the disk space that is free or in the cache

# Read and decode. A decoded batch ends with the image that reaches either limit.
READ_PREFETCH_DEPTH = 1  # encoded batches
DECODE_BATCH_PIXELS = 1 << 25
DECODE_BATCH_SAMPLES = 256
DECODE_PREFETCH_DEPTH = 1  # decoded batches

# The indexed decoder has one thread per segment, so it needs larger batches to fill a GPU.
INDEXED_BATCH_SAMPLES = 1024
INDEXED_BATCH_MEMORY_FRACTION = 0.01  # of total GPU memory, for the RGB pixels of whole images
INDEX_BATCH_BYTES = 1 << 27  # of the files in one index pass

# Cache
MIN_DEFAULT_CACHE_GB = 4.0
DEFAULT_GPU_CACHE_FRACTION = 0.15  # of total GPU memory
MAX_GPU_CACHE_FRACTION = 0.25
SIZE_ESTIMATE_SAMPLES = 256  # files from which the size of a compressed cache is estimated
COMPRESSED_CACHE_MARGIN = 1.25  # covers the error of that estimate, and the indexes' entries
CACHE_SPILL_DISK_FRACTION = 0.25  # of free disk space, for decoded images that exceed cache_gb

# Resize and degrade. Several batches are rendered as one chunk, to amortize kernel launches.
CHUNK_VALUES = {"cpu": 1 << 22, "cuda": 1 << 27}  # channel values
STREAMED_CHUNK_SAMPLES = 256  # a lower limit while decoding, which shortens the time to the first batch

# Prefetch
CHUNK_PREFETCH_DEPTH = 2  # rendered chunks
