"""An indexed decoder of sequential JPEG files, whose RGB output equals libjpeg-turbo's bit for bit.

Huffman decoding is serial only because the bit offset of a block is unknown. `index.build_indexes` reads
each file once on the host, and stores the decoder's state at the start of every segment, a short run of
minimum coded units (MCUs). `gpu.decode_files` then gives each segment of a crop to one GPU thread.
"""
