"""The stored formats: pickles, files and the migrations of earlier versions."""
