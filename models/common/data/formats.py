"""Tells what kind of file was given, so that a good file of the wrong kind is not called bad."""

import os
import re

PICTURE, GIF, VIDEO, PARQUET = "a picture", "a GIF", "a video", "a Parquet file"

_SIGNATURES = {
    "a HEIC picture": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "an AVIF picture": rb"....ftypavi[fs]",
    "a sound file": rb"RIFF....WAVE|ID3|fLaC|....ftypM4A",
    VIDEO: rb"....(ftyp|moov|mdat)|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01|OggS|\0\0\x01\xba|0&\xb2u",
    PICTURE: rb"\x89PNG|\xff\xd8\xff|RIFF....WEBP",
    GIF: rb"GIF8[79]a",
    "a JPEG XL picture": rb"\xff\x0a|....JXL ",
    "an SVG drawing": rb"(<\?xml.*)?<svg",
    "a web page": rb"\s*<(!DOCTYPE |!doctype )?(html|HTML)",
    "a PDF document": rb"%PDF",
    "a playlist": rb"#EXTM3U|ffconcat",
    PARQUET: rb"PAR1",
    "an Arrow file": rb"ARROW1|\xff\xff\xff\xff",
    "a ZIP archive or a spreadsheet": rb"PK\x03\x04",
    "a compressed file": rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd",
    "a Git LFS pointer to a file that was not pulled": rb"version https://git-lfs",
}
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts")


def kind_of(file: object) -> str | None:
    """What a path or a file's contents are, by the first bytes. None if that is not known."""
    if isinstance(file, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(file)):
        try:
            with open(path, "rb") as opened:
                file = opened.read(256)
        except OSError:  # reported by whoever reads the file
            return None
    start = file[:256] if isinstance(file, bytes) else b""
    return next((kind for kind, sign in _SIGNATURES.items() if re.match(sign, start, re.S)), None)


def is_video(file: object) -> bool:
    named = isinstance(file, str | os.PathLike) and str(file).lower().endswith(_VIDEO_SUFFIXES)
    return named or kind_of(file) == VIDEO
