from txl_export.text.hugging_face import END_OF_TEXT

__all__ = ["END_OF_TEXT"]
