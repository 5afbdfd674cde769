name: "@sortline/labelling"
description: Settle, name and approve labels
version: 1.0.0
fiftyone:
  version: "*"
operators: [
  accept, keep, name_items, delete_items, edit_photo, approve,
  accept_open, keep_open, name_items_open, delete_items_open, edit_photo_open, approve_open,
]
