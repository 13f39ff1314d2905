"""Files to batches: readers, one data set type, augmentation and the tf.data pipeline."""
