"""Lower bounds at which two faces count as near-duplicates: copies of a single exposure.

A cosine compares two embeddings, and a correlation compares two grayscale images of the face.
Embeddings alone do not separate a copy from a similar exposure, so the lowest cosine only selects
candidates for a pixel comparison. The bounds rise with the cost of a false positive.
"""

# Selects candidates. Nearly all LFW, ORL and NUAA images reach it against their own copies after
# tone, color, crop, rotation, size and JPEG edits.
MIN_CANDIDATE_COSINE = 0.88
# Without a pixel comparison, for a resized or recompressed copy. It makes copies share one weight
# in a template, and keeps a copy from being enrolled under a second name by an eigenfaces gallery.
MIN_NEAR_DUPLICATE_COSINE = 0.95
# Extends a rejection to a resized or cropped copy. With either bundled encoder, such copies of the
# sample's faces gave 0.972 or more.
MIN_REJECTED_COPY_COSINE = 0.97
# For one file that was embedded twice, which differs only by flip TTA and rounding.
MIN_SAME_FILE_COSINE = 0.99

# Between aligned thumbnails, before copies share one vote in label validation. Nearly all resized,
# cropped and recompressed copies of LFW and ORL images reach it.
MIN_THUMBNAIL_CORRELATION = 0.92
# Between a face and an edited crop file in a group directory. Other exposures seldom reach it.
MIN_CROP_CORRELATION = 0.93
# Between aligned thumbnails, before a rejection removes an enrolled image. With SFace, the sample's
# copies gave 0.964 or more, and its other images 0.948 or less.
MIN_REJECTED_COPY_CORRELATION = 0.96
# Between registered patches of the source images. It separates edited LFW and NUAA images from
# nearby webcam frames and ORL's series.
MIN_PATCH_CORRELATION = 0.975
