"""Training a small, fast student on the predictions of a large teacher.

`widening` makes more structures from the user's, and `job` has them labelled, trains, and measures the student.
"""
