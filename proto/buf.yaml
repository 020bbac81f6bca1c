# tests/app/test_versions.py checks these protos against released.binpb. At each release, run:
#   buf build proto --exclude-source-info --output proto/released.binpb
version: v2
breaking:
  use:
    - FILE
