"""The `correct` command turns a user's measured runs into corrections of later predictions."""
