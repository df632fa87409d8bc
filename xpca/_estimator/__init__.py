"""The parts of `xpca.sklearn.PCA` that translate between scikit-learn's conventions and ours."""
