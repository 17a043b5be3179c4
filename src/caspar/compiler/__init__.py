"""From a model to stages, their derivatives and their structure; and from those to loops."""
