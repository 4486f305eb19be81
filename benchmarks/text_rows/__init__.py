"""A whole build of short chats with no pictures, beside `datasets.map` on the same cores."""
