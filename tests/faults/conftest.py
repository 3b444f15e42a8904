from tests.cli.conftest import bundle, one_thread, text, work_in_a_new_folder

__all__ = ["bundle", "one_thread", "text", "work_in_a_new_folder"]
