"""Koch, Zemel and Salakhutdinov, "Siamese neural networks for one-shot image recognition", 2015."""
