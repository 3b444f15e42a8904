"""Text as people save it, turned into plain lines as it arrives."""

import codecs
import io
import json

from txl_export.errors import InputError

_SIGNATURE_BYTES = 4


class TextReader:
    """Decodes UTF-8, UTF-16 or UTF-32, drops a BOM, and ends every line with a plain newline."""

    def __init__(self, name: str = "the text") -> None:
        self._name = name
        self._start = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._newlines = io.IncrementalNewlineDecoder(None, translate=True)
        self._is_first = True
        self._line = 1

    def feed(self, piece: str | bytes, *, final: bool = False) -> str:
        text = self._decode(piece, final)
        if text and self._is_first:
            text, self._is_first = text.removeprefix("\ufeff"), False
        text = self._newlines.decode(text, final)
        if "\0" in text:
            raise self._not_text("has a NUL character", text.partition("\0")[0].count("\n"))
        try:
            text.encode()
        except UnicodeEncodeError as error:  # how Python passes on a command line's bad bytes
            raise self._not_text(
                "is not valid Unicode", text.count("\n", 0, error.start)
            ) from error
        self._line += text.count("\n")
        return text

    @property
    def held(self) -> str:
        """A carriage return waits, to see whether a line feed follows."""
        return "\r" * (self._newlines.getstate()[1] & 1)

    def _decode(self, data: str | bytes, final: bool) -> str:
        if isinstance(data, str):
            return self._decode(b"", final=True) + data
        if self._decoder is None:
            data = self._start = self._start + data
            if not data or (len(data) < _SIGNATURE_BYTES and not final):
                return ""
            # By the BOM or, without one, by where the zeros fall in the first characters.
            encoding = json.detect_encoding(data).removesuffix("-sig")
            self._decoder = codecs.getincrementaldecoder(encoding)()
        try:
            return self._decoder.decode(data, final)
        except UnicodeDecodeError as error:
            problem = f"is not {error.encoding.upper()} (byte 0x{error.object[error.start]:02x})"
            raise self._not_text(problem, error.object.count(b"\n", 0, error.start)) from error

    def _not_text(self, problem: str, lines_before: int) -> InputError:
        return InputError(
            f"line {self._line + lines_before:,} of {self._name} {problem}; save it as UTF-8 text"
        )
