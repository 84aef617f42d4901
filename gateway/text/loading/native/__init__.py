"""The tokenizer files of other libraries, for a model that has no tokenizer.json."""

from tokenway.gateway.text.loading.native.files import NATIVE_FILES, find_native_file, read_native_file

__all__ = ["NATIVE_FILES", "find_native_file", "read_native_file"]
