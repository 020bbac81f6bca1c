# tests/app/test_versions.py checks these protos against those of the released commit.
version: v2
breaking:
  use:
    - FILE
