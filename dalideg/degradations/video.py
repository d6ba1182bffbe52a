"""Video codecs as single-frame round trips through PyAV."""

from fractions import Fraction

import numpy as np

from dalideg.base.errors import import_extra

MIN_FRAME_SIDE = 64  # x265 needs one whole coding tree unit
# name: (encoder, decoder, options). One thread makes the result repeatable; images run in parallel.
CODECS = {
    "h264": ("libx264", "h264", {}),
    "h265": ("libx265", "hevc", {"x265-params": "log-level=none:pools=none:frame-threads=1"}),
}


def apply_video_codec(name: str, image: np.ndarray, crf: float, _: object) -> np.ndarray:
    """Encode `image` as one 4:2:0 intra frame at the constant rate factor `crf`, and decode it.

    The bottom and right edges are padded to even sides of at least MIN_FRAME_SIDE, and cropped afterward.
    """
    av = import_extra("av", "video")
    encoder_name, decoder_name, options = CODECS[name]
    height, width = image.shape[:2]
    padding = [(0, max(side + side % 2, MIN_FRAME_SIDE) - side) for side in (height, width)]
    frame = av.VideoFrame.from_ndarray(np.pad(image, [*padding, (0, 0)], "edge"), "rgb24")
    encoder = av.CodecContext.create(encoder_name, "w")
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, "yuv420p"
    encoder.framerate, encoder.time_base = Fraction(25), Fraction(1, 25)
    encoder.options = {"crf": str(crf), **options}
    decoder = av.CodecContext.create(decoder_name, "r")
    encoder.thread_count = decoder.thread_count = 1
    packets = [*encoder.encode(frame), *encoder.encode(None), None]
    (decoded,) = (decoded_frame for packet in packets for decoded_frame in decoder.decode(packet))
    return decoded.to_ndarray(format="rgb24")[:height, :width]
