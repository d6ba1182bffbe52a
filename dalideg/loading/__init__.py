"""From a split to batches. The stages, in order:

1. decode: `dalideg.data.decoder` reads and decodes files.
2. cache: `cache` keeps decoded images in memory, or streams them.
3. resize: `crop_config` selects a window of each image, and `resize` resamples it.
4. degrade: `pipeline` joins the stages above to an engine, which renders a plan from `augment`.
5. prefetch: `batches` orders an epoch and renders ahead of the consumer; `loader` is the public class.

`dalideg.data.buffer_sizes` has every buffer size and prefetch depth.
"""
