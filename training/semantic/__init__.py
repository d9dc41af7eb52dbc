"""Images and text in one space: "Finding beans in burgers" and AdaMine, both of 2018."""
