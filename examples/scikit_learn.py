"""Search for a rate, then reuse the network's features. Needs: pip install ".[sklearn]"."""

from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from cnn.sklearn import CNNClassifier, CNNFeatures

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)

classifier = CNNClassifier(input_shape=(1, 8, 8), epochs=5, random_state=0)
search = GridSearchCV(classifier, {"lr": [0.001, 0.01]}, cv=2).fit(X, y)
print(f"{search.best_params_}: {search.score(X_test, y_test):.1%}")

neighbours = make_pipeline(CNNFeatures(search.best_estimator_.model_), KNeighborsClassifier())
accuracy = neighbours.fit(X, y).score(X_test, y_test)
print(f"nearest neighbours on its features: {accuracy:.1%}")
assert accuracy > 0.95
