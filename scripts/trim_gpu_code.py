"""Blanks the GPU code in shared libraries that one architecture will not run, so they compress.

The code is compressed already, and is most of a library's size. Blanking moves nothing, so the
library still loads: CUDA reads a module only when one of its kernels is first launched, and that
launch then fails.
"""

import argparse
import re
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FATBIN_HEADER = struct.Struct("<8sQ")  # The signature, and the size of the images that follow.
FATBIN_SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, FATBIN_HEADER.size)
IMAGE_HEADER = struct.Struct("<H2xIQI8xI")
MACHINE_CODE = 2  # The other kind of image is PTX.
ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"


@dataclass
class Image:
    """One module's code for one architecture."""

    kind: int
    architecture: int
    code: memoryview

    def kernel_names(self) -> list[str]:
        elf = bytes(self.code)
        if elf.startswith(ZSTD_SIGNATURE):
            elf = subprocess.check_output(["zstd", "--decompress", "--stdout"], input=elf)
        return [name.decode() for name in re.findall(rb"\.text\.(\w+)", elf)]


def images(library: bytearray) -> Iterator[Image]:
    position = 0
    while (position := library.find(FATBIN_SIGNATURE, position)) != -1:
        _, total = FATBIN_HEADER.unpack_from(library, position)
        position += FATBIN_HEADER.size
        end = position + total
        while position < end:
            kind, offset, padded, compressed, architecture = IMAGE_HEADER.unpack_from(
                library, position
            )
            start = position + offset
            position = start + padded
            code = memoryview(library)[start : start + (compressed or padded)]
            yield Image(kind, architecture, code)


def trim(path: Path, architecture: int, unwanted: re.Pattern[str]) -> None:
    library = bytearray(path.read_bytes())
    for image in images(library):
        runs = image.kind == MACHINE_CODE and image.architecture == architecture
        if not runs or any(map(unwanted.search, image.kernel_names())):
            image.code[:] = bytes(len(image.code))
    path.write_bytes(library)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", type=int, help="the one to keep, such as 90")
    parser.add_argument(
        "unwanted",
        type=re.compile,
        help="also blank each module that has a kernel whose mangled name matches this pattern",
    )
    parser.add_argument("libraries", type=Path, nargs="+")
    arguments = parser.parse_args()
    for path in arguments.libraries:
        trim(path, arguments.architecture, arguments.unwanted)


if __name__ == "__main__":
    main()
