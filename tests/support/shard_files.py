"""Write WebDataset shards."""

import io
import tarfile


def write_shard(path, files):
    """Write the PNG `files` with their directory names as classes."""
    with tarfile.open(path, "w") as archive:
        for file in files:
            for suffix, content in ((".png", file.read_bytes()), (".cls", file.parent.name.encode())):
                member = tarfile.TarInfo(file.stem + suffix)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
