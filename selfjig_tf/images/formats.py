"""Identifying image formats from their first bytes, including the ones that are not supported."""

import re
import struct

from .validation import JPEG_MAGIC, PNG_MAGIC

TIFF_MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HEADER_BYTES = 352
PNG_BIT_DEPTH_OFFSET = 24
_UNSUPPORTED_FORMATS = {
    "DICOM": rb".{128}DICM",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "camera RAW": rb"II\*\0.{4}CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|.{4}ftypcrx |II.{4}HEAPCCDR|FOVb",
    "Photoshop": rb"8BPS\0",
    "OpenEXR": rb"\x76\x2f\x31\x01",
    "Radiance HDR": rb"#\?(?:RADIANCE|RGBE)",
    "FITS": rb"SIMPLE  =",
    "NIfTI": rb".{344}n[+i]1\0",
    "Zeiss CZI": rb"ZISRAWFILE",
    "Nikon ND2": rb"\xda\xce\xbe\x0a",
    "JPEG XR": rb"II\xbc\x01",
    "SVG": rb"\s*(?:<\?xml[^>]*>\s*)?(?:<![^>]*>\s*)*+<svg",
}
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MAX_JPEG_SEGMENTS = 1024


def identify_unsupported_format(data: bytes) -> str | None:
    if data.startswith(JPEG_MAGIC):
        marker, bit_depth, *_ = read_jpeg_frame_header(data) or (0, 8)
        return "lossless JPEG" if marker & 3 == 3 else "12-bit JPEG" if bit_depth == 12 else None
    header = data[:HEADER_BYTES]
    return next((name for name, pattern in _UNSUPPORTED_FORMATS.items() if re.match(pattern, header, re.DOTALL)), None)


def describe_unsupported(format_name: str) -> str:
    return f"{format_name} is not supported; convert the file to PNG or TIFF"


def read_shape(data: bytes) -> tuple[int, int] | None:
    """(height, width) from the header of a JPEG or PNG file."""
    if data.startswith(PNG_MAGIC) and len(data) > 25:
        return struct.unpack_from(">II", data, 16)[::-1]
    return header[2:] if data.startswith(JPEG_MAGIC) and (header := read_jpeg_frame_header(data)) else None


def read_jpeg_frame_header(data: bytes) -> tuple[int, int, int, int] | None:
    """(marker, bits per sample, height, width). Pillow's parser refuses some files that libjpeg accepts."""
    offset = 2
    for _ in range(_MAX_JPEG_SEGMENTS):
        if not (segment := _JPEG_SEGMENT.search(data, offset)):
            break
        if segment[1][0] in _JPEG_FRAME_MARKERS:
            bits, height, width = struct.unpack(">BHH", data[segment.end() : segment.end() + 5].ljust(5, b"\0"))
            return segment[1][0], bits, height, width
        offset = segment.start(2) + int.from_bytes(segment[2])
    return None
