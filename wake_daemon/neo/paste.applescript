-- Submits a prompt in a desktop app, and leaves the person's draft and clipboard as they were.
-- It fails only before Return has been pressed, so a failure is safe to retry.

on run {appName, pid, tabKey, seedKey, wakeText}
	if pid is "" then
		tell application appName to activate
		set appId to id of application appName
		tell application "System Events"
			set pid to unix id of (first application process whose bundle identifier is appId)
		end tell
	end if
	set pid to pid as integer
	tell application "System Events"
		set frontmost of (first application process whose unix id is pid) to true
	end tell
	delay 1

	if tabKey is not "" then pressKey(pid, last character of tabKey, true, tabKey starts with "shift+")
	if seedKey is "r-undo" then
		pressKey(pid, "r", false, false)
		pressKey(pid, "z", true, false)
	else if seedKey is not "" then
		pressKey(pid, seedKey, false, false)
	end if

	set previousClipboard to clipboardText()
	set the clipboard to ""
	try
		pressKey(pid, "a", true, false)
		pressKey(pid, "x", true, false)
	on error failureText
		set the clipboard to previousClipboard
		error failureText
	end try
	set draft to clipboardText()
	try
		pasteText(pid, wakeText)
		if appName is "Codex" then pressKey(pid, 53, false, false) -- Escape closes its suggestions
		pressKey(pid, 36, false, false) -- Return
	on error failureText
		-- A draft that cannot be put back matters more than what was on the clipboard.
		if draft is "" then set draft to previousClipboard
		set the clipboard to draft
		error failureText
	end try
	try
		delay 1
		if draft is not "" then pasteText(pid, draft)
		set the clipboard to previousClipboard
	end try
end run

on pasteText(pid, someText)
	set the clipboard to someText
	pressKey(pid, "v", true, false)
end pasteText

on clipboardText()
	try
		return the clipboard as text
	on error
		return ""
	end try
end clipboardText

-- One key, given as a character or a key code, and only while the app is still in front.
on pressKey(pid, aKey, withCommand, withShift)
	tell application "System Events"
		if unix id of (first application process whose frontmost is true) is not pid then
			error "another app came to the front"
		else if class of aKey is integer then
			key code aKey
		else if withShift then
			keystroke aKey using {command down, shift down}
		else if withCommand then
			keystroke aKey using command down
		else
			keystroke aKey
		end if
	end tell
	delay 0.4
end pressKey
